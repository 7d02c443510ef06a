# A project of its own, which uses everkernel as any other would. Copy the folder anywhere.
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where everkernel is installed>
#   cmake -S . -B build -DEVERKERNEL_SOURCE=<a checkout> -DCMAKE_BUILD_TYPE=Release
cmake_minimum_required(VERSION 3.22)
project(embed C CXX)

if(EVERKERNEL_SOURCE)
  add_subdirectory(${EVERKERNEL_SOURCE} everkernel)
else()
  find_package(everkernel 0.1 REQUIRED)
endif()

add_executable(decode_cpp decode.cpp)
target_link_libraries(decode_cpp PRIVATE everkernel::everkernel)

add_executable(decode_c decode.c)
target_link_libraries(decode_c PRIVATE everkernel::c)
