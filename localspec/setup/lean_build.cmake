# llama-cpp-python forces llama.cpp's "common" library on, and never loads it. CMake reads this
# after each project(), where a plain variable hides the forced one in the cache.
set(LLAMA_BUILD_COMMON OFF)
