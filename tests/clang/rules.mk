# The checks that need clang's runtimes. They take minutes, so `make test` leaves them out.

FUZZ_SECONDS ?= 300

clang_PACKAGES := clang libclang-rt-dev libgtest-dev libomp-dev
clang_OPTIONS := -DTRUNKLINE_CUDA=OFF -DCMAKE_CXX_COMPILER=clang++

.PHONY: fuzz test-races

# Leaks are looked for only at the end, since each spare plan would start a search.
fuzz: configure-clang
	$(CCACHE) cmake --build build/clang -j $(JOBS) --target fuzzer
	mkdir -p build/clang/corpus
	cd build/clang && OMP_WAIT_POLICY=passive ASAN_OPTIONS=malloc_context_size=4:quarantine_size_mb=16 \
	  tests/clang/fuzzer corpus -max_total_time=$(FUZZ_SECONDS) -max_len=512 -len_control=0 -detect_leaks=0

# Archer, which LLVM's OpenMP loads by itself, tells ThreadSanitizer of OpenMP's barriers.
test-races: configure-clang
	$(CCACHE) cmake --build build/clang -j $(JOBS) --target race_tests
	OMP_WAIT_POLICY=passive TSAN_OPTIONS=ignore_noninstrumented_modules=1 \
	  build/clang/tests/clang/race_tests
