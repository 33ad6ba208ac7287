#pragma once

// The subcommands of `shardgrad`. Each takes the arguments from its own name on, and returns an
// exit status.
namespace tools {

int run_command(int argc, char** argv);
int plan_command(int argc, char** argv);
int report_command(int argc, char** argv);
int checkpoint_command(int argc, char** argv);
int info_command(int argc, char** argv);

}  // namespace tools
