# Each solved lesson runs its measurement and its checks.
set(folder ${PROJECT_SOURCE_DIR}/samples/lessons)
file(GLOB lessons CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/[0-9][0-9]_*)
foreach(lesson IN LISTS lessons)
  add_test(NAME lesson_${lesson} COMMAND lesson_${lesson})
  set_tests_properties(lesson_${lesson} PROPERTIES
    LABELS lessons TIMEOUT 300 ENVIRONMENT OMP_WAIT_POLICY=passive)
endforeach()

# These build students' trees against the installed library, which has no sanitizer's flags.
if(PROJECT_IS_TOP_LEVEL AND NOT SHARDGRAD_SANITIZE)
  function(add_tree_test name script)
    add_test(NAME Course.${name}
      COMMAND python3 -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${PROJECT_BINARY_DIR})
    set_tests_properties(Course.${name} PROPERTIES
      LABELS course TIMEOUT 1800 ENVIRONMENT CXX=${CMAKE_CXX_COMPILER} ${ARGN})
  endfunction()
  add_tree_test(OnlyRightAnswersScore course_test.py PROCESSORS 2)
  add_tree_test(TheGraderSurvivesMishaps grader_test.py)
endif()
