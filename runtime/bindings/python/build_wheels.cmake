# Under pip the CUDA headers come from NVIDIA's wheels in the build environment, unless the user has named a folder.
if(NOT EVERKERNEL_CUDA_HOME AND NOT DEFINED ENV{EVERKERNEL_CUDA_HOME})
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(*nvidia.__path__, sep=';', end='')"
                  OUTPUT_VARIABLE wheel_folders ERROR_QUIET)
  set(EVERKERNEL_CUDA_HOME "${wheel_folders}" CACHE PATH "" FORCE)
endif()
