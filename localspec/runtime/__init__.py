"""llama.cpp behind safe Python objects. Nothing else imports llama_cpp or ctypes."""
