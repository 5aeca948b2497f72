cmake_minimum_required(VERSION 3.24)
project(jtcoll LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "jtcoll needs Linux, for memfd and futex.")
endif()

option(JTCOLL_WERROR "Treat compiler warnings as errors" OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_subdirectory(kernels/cpu)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds the folder of the first of these Python packages that is installed, without importing it.
function(find_python_package result)
  foreach(name ${ARGN})
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
        "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
    if(NOT failed)
      set(${result} ${folder} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "The build needs the Python package ${ARGV1}. See BUILD.md.")
endfunction()

find_python_package(nanobind_folder nanobind)
find_python_package(jaxlib_folder jaxlib)
# Both ship dlpack.h. An isolated build takes the small one, and an offline build has Torch.
find_python_package(dlpack_folder tvm_ffi torch)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_folder}/cmake)

file(GLOB bindings CONFIGURE_DEPENDS kernels/cpu/python/*.cc)
nanobind_add_module(_cpu NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
target_link_libraries(_cpu PRIVATE jtcoll_core)
# A small call passes through many short functions, in several files.
include(CheckIPOSupported)
check_ipo_supported(RESULT has_lto)
set_target_properties(_cpu jtcoll_core PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${has_lto})
target_include_directories(_cpu SYSTEM PRIVATE ${dlpack_folder}/include ${jaxlib_folder}/include)
nanobind_add_stub(_cpu_stub MODULE _cpu OUTPUT _cpu.pyi PYTHON_PATH $<TARGET_FILE_DIR:_cpu> DEPENDS _cpu)

install(TARGETS _cpu LIBRARY DESTINATION jtcoll_kernels)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_cpu.pyi DESTINATION jtcoll_kernels)
