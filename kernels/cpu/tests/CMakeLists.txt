# The engine's own tests, with no Python. `make test-native` builds them three ways.
cmake_minimum_required(VERSION 3.24)
project(jtcoll_native_tests LANGUAGES CXX)

add_subdirectory(.. core)
file(GLOB tests CONFIGURE_DEPENDS *.cc)
add_executable(native_tests ${tests})
# See ranks.cc for why mmap is wrapped.
target_link_libraries(native_tests PRIVATE jtcoll_core -Wl,--wrap=mmap -Wl,--wrap=munmap)
