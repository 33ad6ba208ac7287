#!/usr/bin/env bash
# Unpacks the build's archive outside the checkout, and builds and runs the starter project against it.
set -euo pipefail
build=$1 compiler=$2 generator=$3
source=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$(mktemp -d -t 'shardgrad installed.XXXXXX')"
trap 'rm -rf "$PWD"' EXIT

cpack --config "$build/CPackConfig.cmake" -B "$PWD"
mkdir prefix
tar -xzf shardgrad-*.tar.gz -C prefix --strip-components 1
[[ $(ls prefix/include) == shardgrad ]]
prefix/bin/shardgrad info
prefix/bin/train_gpt --data "$source/README.md" --device cpu --layers 1 --steps 2 --sample 0 | grep 'step 2/2'

cp -r "$source/samples/starter" .
cmake -S starter -B built -G "$generator" -DCMAKE_PREFIX_PATH="$PWD/prefix" -DCMAKE_CXX_COMPILER="$compiler"
cmake --build built
(($(wc -l <starter/main.cpp) <= 70))
ctest --test-dir built --no-tests=error --output-on-failure

# A run that is stopped and moved to other layouts must follow the unbroken one.
export OMP_WAIT_POLICY=passive
starter=(built/starter --device cpu --steps 80 --eval-every 10)
resumed=("${starter[@]}" --save run --resume run --log resumed.jsonl)
"${starter[@]}" --log whole.jsonl
"${resumed[@]}" --ranks 3 --strategy fsdp --stop-after 25
"${resumed[@]}" --ranks 4 --tp 2 --pp 2 --accumulate 2 --recompute --stop-after 45 | grep 'after step 25'
launch=(env SHARDGRAD_RANKS=2) backend=threads
mpiexec=$(sed -n 's/^MPIEXEC_EXECUTABLE:[A-Z]*=//p' "$build/CMakeCache.txt")
if grep -q '^back ends.*mpi' <<<"$(prefix/bin/shardgrad info)"; then
  # As in support/process.cpp: on this machine alone, as any user and on any cores.
  launch=(env OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
    OMPI_MCA_btl_vader_single_copy_mechanism=none "$mpiexec" -n 2) backend=mpi
else
  echo "This build has no MPI, so the last part runs on threads."
fi
"${launch[@]}" "${resumed[@]}" --strategy ddp | tee last.txt
grep -q "ddp on 2 ranks ($backend)" last.txt
grep -q 'resuming after step 45' last.txt

losses() { grep -o 'loss":[^,}]*' "$1" | cut -d : -f 2; }
paste <(losses whole.jsonl) <(losses resumed.jsonl) | awk '
  NR == 1 { first = $1 }
  NF != 2 || ($1 - $2) ^ 2 > (1e-3 * $1) ^ 2 { print "loss " NR " differs: " $0; wrong = 1 }
  { last = $1 }
  END { exit wrong || NR != 80 + 8 + 1 || last > first / 5 }'
