# Peers are the parts of tests and benchmarks that nvcc builds. They are slow to build and need a GPU to run.
include_guard(GLOBAL)
find_program(EVERKERNEL_NVIDIA_SMI nvidia-smi)
set(peers_can_run OFF)
if(EVERKERNEL_NVIDIA_SMI)
  set(peers_can_run ON)
endif()
option(EVERKERNEL_PEERS "Build the comparisons with CUB, cuBLAS and a launch, if there is a CUDA toolkit" ${peers_can_run})
set(EVERKERNEL_PEERS_ARCHITECTURE native CACHE STRING "What to build the peers for, as for nvcc -arch=")

# Adds C++17 CUDA files to `target`. Needs find_package(CUDAToolkit).
function(everkernel_add_nvcc_sources target)
  foreach(file IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER ${file} name)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -O2 -std=c++17 -arch=${EVERKERNEL_PEERS_ARCHITECTURE} -Xcompiler=-fPIC
              -I${PROJECT_SOURCE_DIR}/kernels/sort/include -I${PROJECT_SOURCE_DIR}/kernels/primitives/include
              -I${PROJECT_SOURCE_DIR}/device/include -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${file}
              -o ${object}
      DEPENDS ${file}
      DEPFILE ${object}.d
      COMMENT "Building ${file} with nvcc"
      VERBATIM)
    target_sources(${target} PRIVATE ${object})
  endforeach()
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()
