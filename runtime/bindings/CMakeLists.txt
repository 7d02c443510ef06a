# Each binding is compiled as one unit, since nearly all of its time goes to the headers.
add_library(everkernel_described OBJECT EXCLUDE_FROM_ALL described_type.cpp)
set_target_properties(everkernel_described PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(everkernel_described PUBLIC everkernel everkernel_private)

# The C API is a shared library with all of everkernel inside, so its users need no C++ compiler or linker.
file(GLOB c_sources CONFIGURE_DEPENDS c/*.cpp)
add_library(everkernel_c SHARED ${c_sources})
add_library(everkernel::c ALIAS everkernel_c)
set_target_properties(everkernel_c PROPERTIES EXPORT_NAME c SOVERSION 0 UNITY_BUILD ON
                      EXCLUDE_FROM_ALL $<NOT:$<BOOL:${EVERKERNEL_INSTALL}>>
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/c/exports.map)
target_include_directories(everkernel_c PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/c/include>)
target_compile_definitions(everkernel_c PRIVATE EVERKERNEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(everkernel_c PRIVATE everkernel_described)
target_link_options(everkernel_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/c/exports.map)

if(EVERKERNEL_PYTHON)
  add_subdirectory(python)
endif()
