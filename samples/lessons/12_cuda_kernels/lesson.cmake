# The kernels run on the grid of the project's simulator, which needs no CUDA toolkit.
add_library(course_simulator STATIC
  ${BORROWED}/tests/cuda_sim/kernels/fiber.cpp ${BORROWED}/tests/cuda_sim/kernels/grid.cpp)
target_include_directories(course_simulator PUBLIC
  ${BORROWED}/tests ${CMAKE_CURRENT_LIST_DIR}/no_toolkit)
target_compile_features(course_simulator PUBLIC cxx_std_20)
target_link_libraries(course_simulator PRIVATE fmt::fmt)
target_link_libraries(answer_${lesson} PUBLIC course_simulator)

# With trace-pc, every straight run of the answer's code calls a function of the checks, which
# count each thread's steps.
target_compile_options(answer_${lesson} PRIVATE -fsanitize-coverage=trace-pc -Wno-unknown-pragmas)
if(NOT SHARDGRAD_SANITIZE MATCHES undefined)
  # An index outside a shared array raises SIGILL, which the checks explain.
  target_compile_options(answer_${lesson} PRIVATE
    -fsanitize=bounds -fsanitize-undefined-trap-on-error)
endif()

# The answer reports every access to memory to access_hooks.cpp. A real sanitizer cannot be combined
# with that, so under one the checks see no accesses, and find no races.
target_sources(lesson_${lesson} PRIVATE ${CMAKE_CURRENT_LIST_DIR}/races.cpp)
if(NOT SHARDGRAD_SANITIZE AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize=)
  target_compile_options(answer_${lesson} PRIVATE -fsanitize=thread)
  target_sources(lesson_${lesson} PRIVATE ${CMAKE_CURRENT_LIST_DIR}/access_hooks.cpp)
endif()

# Compilers refuse a precompiled header that was made with other sanitizers.
set_target_properties(answer_${lesson} PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
