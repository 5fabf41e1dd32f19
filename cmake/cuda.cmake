set(TRUNKLINE_CUDA_SOURCES)
target_sources(trunkline PRIVATE src/cuda/absent.cpp)
