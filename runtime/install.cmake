# Installs what `find_package(everkernel)` needs.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/everkernel)

install(TARGETS everkernel everkernel_c EXPORT everkernel INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(folder IN LISTS public_folders ITEMS runtime/bindings/c/include)
  install(DIRECTORY ${folder}/ TYPE INCLUDE)
endforeach()
install(EXPORT everkernel NAMESPACE everkernel:: FILE everkernelTargets.cmake DESTINATION ${package_folder})

file(CONFIGURE OUTPUT everkernelConfig.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
# everkernel::c needs neither, and a project in C alone could not link the static library anyway.
if(CMAKE_CXX_COMPILER_LOADED)
  find_dependency(Threads)
  find_dependency(fmt)
endif()
include("${CMAKE_CURRENT_LIST_DIR}/everkernelTargets.cmake")
]])
write_basic_package_version_file(everkernelConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/everkernelConfig.cmake ${PROJECT_BINARY_DIR}/everkernelConfigVersion.cmake
        DESTINATION ${package_folder})
