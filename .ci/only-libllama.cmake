# llama-cpp-python also builds llama.cpp's helper library, which it never loads.
set(LLAMA_BUILD_COMMON OFF)
