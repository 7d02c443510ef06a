"""Another CMake project can depend on the library."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PROGRAM = """
#include <everkernel/decoder.hpp>
#include <iostream>

int main() {
  everkernel::Runtime runtime({.device = everkernel::Device::cpu});
  std::cout << runtime.download(runtime.upload(std::vector{42}))[0];
  std::cout << everkernel::Model::inspect("llama-3.2-1b").layers;
}
"""


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def configure_user(tmp_path):
    def configure(dependency, *options):
        (tmp_path / "main.cpp").write_text(PROGRAM)
        (tmp_path / "CMakeLists.txt").write_text(
            f"cmake_minimum_required(VERSION 3.22)\nproject(user CXX)\n{dependency}\n"
            "add_executable(user main.cpp)\ntarget_link_libraries(user PRIVATE everkernel::everkernel)\n"
        )
        run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja", *options)
        return tmp_path / "build"

    return configure


def test_installed_package_is_found_after_a_move(configure_user, tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved")
    build = configure_user("find_package(everkernel 0.1 REQUIRED)", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    assert run(build / "user") == "4216"


def test_subdirectory_adds_only_the_library(configure_user):
    cuda_home = re.search(r"^EVERKERNEL_CUDA_HOME:\w+=(.*)", (ROOT / "build/CMakeCache.txt").read_text(), re.MULTILINE)
    build = configure_user(f'add_subdirectory("{ROOT}" everkernel)', f"-DEVERKERNEL_CUDA_HOME={cuda_home[1]}")
    # The library itself takes minutes, so this builds just what depends on where the project stands.
    objects = ["CMakeFiles/user.dir/main.cpp.o", "everkernel/CMakeFiles/everkernel.dir/bundled_headers.cpp.o"]
    run("cmake", "--build", build, "--target", *objects)
    assert not {"samples", "tests"} & {path.name for path in (build / "everkernel").iterdir()}
