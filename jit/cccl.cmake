# Finds a recent CCCL (libcu++ and CUB), and installs it beside the library for toolkits whose own is old or missing.
include(GNUInstallDirs)
set(EVERKERNEL_CCCL_DIR "" CACHE PATH "CCCL 3.0 or later, as the folder with cub/ and cuda/. By default the toolkit's")

function(everkernel_find_cccl result)
  foreach(folder IN LISTS ARGN)
    foreach(candidate ${folder}/cccl ${folder})
      if(EXISTS ${candidate}/cuda/std/__cccl/version.h)
        file(STRINGS ${candidate}/cuda/std/__cccl/version.h line REGEX "^#define CCCL_VERSION ")
        string(REGEX MATCH "[0-9]+" version "${line}")
        if(version GREATER_EQUAL 2007000)
          get_filename_component(candidate ${candidate} ABSOLUTE)
          set(${result} ${candidate} PARENT_SCOPE)
          set(${result}_version ${version} PARENT_SCOPE)
          return()
        endif()
      endif()
    endforeach()
  endforeach()
  set(${result} "" PARENT_SCOPE)
endfunction()

# Toolkits and wheels hold CCCL's headers without its licence, so cccl_license.txt is a copy of that of CCCL 3.0.1.
function(everkernel_install_cccl folder destination)
  if(folder)
    install(DIRECTORY ${folder}/cub ${folder}/cuda ${folder}/nv ${folder}/thrust
            DESTINATION ${destination} MESSAGE_NEVER ${ARGN})
    install(FILES ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cccl_license.txt DESTINATION ${destination} RENAME LICENSE ${ARGN})
  endif()
endfunction()

if(EVERKERNEL_CCCL_DIR)
  everkernel_find_cccl(cccl ${EVERKERNEL_CCCL_DIR})
else()
  everkernel_find_cccl(cccl $ENV{EVERKERNEL_CCCL_DIR} ${EVERKERNEL_CUDA_HEADER_FOLDERS})
endif()
if(NOT cccl OR cccl_version LESS 3000000)
  message(WARNING "Found no CCCL 3.0 or later. Without it this build cannot use an NVRTC before 12.8, and before 13.0 "
                  "tasks lack some of CUB. Run `pip install --target cccl nvidia-cuda-cccl`, and set "
                  "EVERKERNEL_CCCL_DIR to cccl/nvidia/cu13/include/cccl.")
endif()

# pip builds in a temporary folder. Anyone could later put a library there, so a wheel must not look in it.
set(remember "$<NOT:$<BOOL:${SKBUILD}>>")
set(data_folder ${CMAKE_INSTALL_DATADIR}/everkernel)
set_property(SOURCE jit/own_folders.cpp PROPERTY COMPILE_DEFINITIONS
             "EVERKERNEL_BUILD_CUDA_HOME=\"$<${remember}:${EVERKERNEL_CUDA_HOME}>\""
             "EVERKERNEL_BUILD_CCCL=\"$<${remember}:${cccl}>\"" "EVERKERNEL_INSTALLED_CCCL=\"${data_folder}/cccl\"")

if(EVERKERNEL_INSTALL)
  everkernel_install_cccl("${cccl}" ${data_folder}/cccl)
  # The library is static, so only the program's own build knows where the package has been moved to.
  file(CONFIGURE OUTPUT location.cpp CONTENT [[
// Tells everkernel where its package is.
extern "C" __attribute__((weak)) const char* const everkernel_package_file = __FILE__;
]])
  install(FILES ${PROJECT_BINARY_DIR}/location.cpp DESTINATION ${data_folder})
  target_sources(everkernel INTERFACE $<INSTALL_INTERFACE:${data_folder}/location.cpp>)
endif()
if(EVERKERNEL_PYTHON)
  everkernel_install_cccl("${cccl}" everkernel/cccl COMPONENT python EXCLUDE_FROM_ALL)
endif()
