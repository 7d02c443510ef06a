# Tests that use the headers of the sort and the primitives as others would, through a CUDA toolkit alone.
find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_FOUND OR EVERKERNEL_SANITIZE)
  return()
endif()
find_library(EVERKERNEL_NVJITLINK nvJitLink HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT EVERKERNEL_NVJITLINK OR NOT TARGET CUDA::nvrtc)
  return()
endif()

set(sort_include ${PROJECT_SOURCE_DIR}/kernels/sort/include)
list(GET CUDAToolkit_INCLUDE_DIRS 0 toolkit_include)
add_executable(everkernel_peer_tests peers/sort_outside.cpp peers/primitives_outside.cpp)
add_test(NAME everkernel_peer_tests COMMAND everkernel_peer_tests)
target_compile_features(everkernel_peer_tests PRIVATE cxx_std_17)
target_include_directories(everkernel_peer_tests PRIVATE ${sort_include})
target_compile_definitions(everkernel_peer_tests PRIVATE EVERKERNEL_ROOT="${PROJECT_SOURCE_DIR}"
                                                         EVERKERNEL_TOOLKIT_INCLUDE="${toolkit_include}")
# CUDA::nvrtc would also link the driver, and the tests would not start on a machine without one.
target_link_libraries(everkernel_peer_tests PRIVATE GTest::gtest_main CUDA::cudart_static ${CUDA_nvrtc_LIBRARY}
                                                    ${EVERKERNEL_NVJITLINK})

include(${PROJECT_SOURCE_DIR}/samples/benchmarks/nvcc.cmake)
if(EVERKERNEL_PEERS)
  everkernel_add_nvcc_sources(everkernel_peer_tests peers/sort_against_cub.cu peers/sort_sizes.cu
                              peers/primitives_against_cub.cu)
endif()
