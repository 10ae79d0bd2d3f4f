# llama-cpp-python forces llama.cpp's "common" library on, and never loads it. run.py has CMake read
# this after each project(), where a plain variable hides the forced one in the cache.
set(LLAMA_BUILD_COMMON OFF)
