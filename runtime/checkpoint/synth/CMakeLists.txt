volley_library(volley_synth)
target_link_libraries(volley_synth PUBLIC volley_checkpoint volley_text PRIVATE Threads::Threads)
# Code that runs once and is slow to optimise.
set_source_files_properties(documents.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
