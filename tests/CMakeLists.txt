# One GoogleTest program, everkernel_tests, holds the whole suite. Each folder is also a program of its own that is
# built on request: tests/kernels/gemm is the target test_kernels_gemm.
find_package(GTest REQUIRED)
find_library(EVERKERNEL_RAPIDCHECK rapidcheck REQUIRED)

# The tests themselves gain little from optimisation, and take three times as long to compile with it.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  string(REGEX REPLACE "-O[1-3]" "-Og" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
else()
  string(REPLACE "-O3" "-O1" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
endif()

# With CMAKE_UNITY_BUILD, each folder is one unit.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(everkernel_test_support STATIC ${support})
target_link_libraries(everkernel_test_support PUBLIC everkernel everkernel_private GTest::gtest_main GTest::gmock
                                                     ${EVERKERNEL_RAPIDCHECK})

add_executable(everkernel_tests)
add_test(NAME everkernel_tests COMMAND everkernel_tests)

file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER files EXCLUDE REGEX "^(support|peers|fuzz|growth)/")
foreach(file IN LISTS files)
  cmake_path(GET file PARENT_PATH folder)
  string(MAKE_C_IDENTIFIER "test_${folder}" target)
  if(NOT TARGET ${target})
    add_library(${target}_objects OBJECT)
    target_link_libraries(${target}_objects PUBLIC everkernel_test_support)
    add_executable(${target} EXCLUDE_FROM_ALL)
    target_link_libraries(${target} PRIVATE ${target}_objects)
    target_link_libraries(everkernel_tests PRIVATE ${target}_objects)
  endif()
  target_sources(${target}_objects PRIVATE ${file})
endforeach()
target_link_libraries(test_runtime_bindings_objects PUBLIC everkernel::c)
target_compile_definitions(test_runtime_bindings_objects PRIVATE EVERKERNEL_VERSION="${PROJECT_VERSION}")
target_compile_definitions(test_kernels_primitives_objects PRIVATE EVERKERNEL_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")

# This program has its own copy of the planner and the scheduler, in which each basic block counts itself.
file(GLOB growth_tests CONFIGURE_DEPENDS growth/*_test.cpp)
set_source_files_properties(${growth_tests} PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=trace-pc)
add_executable(everkernel_growth_tests ${growth_tests} growth/work.cpp)
target_link_libraries(everkernel_growth_tests PRIVATE everkernel everkernel_private GTest::gtest_main)
# It copies whole folders: where the library has joined one, the linker can take only all of it or none.
foreach(folder graph decode)
  file(GLOB_RECURSE counted CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/runtime/${folder}/*.cpp)
  add_library(everkernel_counted_${folder} OBJECT ${counted})
  target_compile_options(everkernel_counted_${folder} PRIVATE -fsanitize-coverage=trace-pc)
  target_link_libraries(everkernel_counted_${folder} PRIVATE everkernel everkernel_private)
  target_link_libraries(everkernel_growth_tests PRIVATE everkernel_counted_${folder})
endforeach()
add_test(NAME everkernel_growth_tests COMMAND everkernel_growth_tests)

# These have builds of their own. This target is never built, and only tells clang-tidy how to read them.
file(GLOB built_elsewhere CONFIGURE_DEPENDS fuzz/*.cpp ../samples/embed/*.cpp)
add_library(everkernel_built_elsewhere OBJECT EXCLUDE_FROM_ALL ${built_elsewhere})
set_target_properties(everkernel_built_elsewhere PROPERTIES UNITY_BUILD OFF)
target_link_libraries(everkernel_built_elsewhere PRIVATE everkernel everkernel_private)

include(peers/peers.cmake)
