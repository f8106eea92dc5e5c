# `emulate` sets OUT, CUDA and MLX.
CXXFLAGS = -std=c++20 -O2 -ftree-vectorize -march=native -fPIC -fwrapv -fno-strict-aliasing -fno-math-errno \
	-fno-trapping-math -fno-semantic-interposition -fopenmp-simd -Wall -Wextra -Werror -DNDEBUG \
	-isystem $(CUDA)/include -isystem $(MLX)/include -DNVRTC_PATH='"$(CUDA)/lib/libnvrtc.so.13"'
OBJECTS = $(patsubst %.cpp,$(OUT)/%.o,$(wildcard */*.cpp))

# One library answers to all the names.
$(OUT)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared -o $@.new $^ -ldl
	mv $@.new $@
	for name in libcuda.so libnvrtc.so.13 libcublasLt.so.13; do ln -sf libcuda.so.1 $(OUT)/$$name; done

$(OUT)/ptx/%.o: CXXFLAGS += -fvisibility=hidden
$(OUT)/ptx/parser.o: CXXFLAGS += -O1

$(OUT)/%.o: %.cpp $(wildcard */*.h)
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c -o $@ $<
