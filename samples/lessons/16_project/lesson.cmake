# The sample GPT is a library of its own, so that the grader does not take its calls for the student's.
add_library(model_${lesson} STATIC
  ${BORROWED}/samples/models/decoder.cpp ${BORROWED}/samples/models/gpt.cpp)
target_include_directories(model_${lesson} PUBLIC ${BORROWED}/samples)
target_link_libraries(model_${lesson} PUBLIC grading)
target_precompile_headers(model_${lesson} REUSE_FROM grading)
target_link_libraries(answer_${lesson} PUBLIC model_${lesson})
