// Our quantized kernel as an MLX primitive, so that it is lazy and has a gradient like any other.
//
// Called from Python, it would have to evaluate its input inside a gradient. MLX then keeps every
// intermediate array of the pass, which is nine times the memory.

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

extern "C" {
#include "../cpu/kernels/quantized.h"
}

namespace mx = mlx::core;

namespace {

using Kernel = decltype(&multiply_quantized);
using Arrays = std::vector<mx::array>;

enum { X, EXPERTS, WORDS, SCALES, BIASES, INPUTS };
constexpr int64_t WORTH_WAKING_THREADS = 1 << 21;  // Multiplications.

// Each row of X times its expert's matrix. A plain layer has one expert.
struct Product : mx::UnaryPrimitive {
    const Kernel kernel;
    const Quantized layout;

    Product(mx::Stream stream, Kernel kernel, Quantized layout)
        : UnaryPrimitive(stream), kernel(kernel), layout(layout) {}

    static mx::array of(Arrays inputs, mx::Stream stream, Kernel kernel, Quantized layout) {
        const int outputs = layout.transposed ? layout.columns : layout.rows;
        const mx::Shape shape = {inputs[X].shape(0), outputs};
        for (auto &input : inputs)
            if (!input.is_available() || !input.flags().row_contiguous)
                input = mx::contiguous(input, false, stream);
        return {shape, mx::float32, std::make_shared<Product>(stream, kernel, layout), inputs};
    }

    void eval_cpu(const Arrays &in, mx::array &out) override {
        out.set_data(mx::allocator::malloc(out.nbytes()));
        const int64_t n = out.shape(0), inputs = in[X].shape(1), outputs = out.shape(1);
        const int64_t groups = layout.rows * layout.columns / layout.group_size;
        const int64_t code_bytes = groups * layout.group_size * layout.bits / 8;
        const int64_t scale_bytes = groups * in[SCALES].itemsize();
        const int64_t last_expert = in[SCALES].size() / groups - 1;
        const float *x = in[X].data<float>();
        const uint32_t *experts = last_expert ? in[EXPERTS].data<uint32_t>() : nullptr;
        const uint8_t *codes = in[WORDS].data<uint8_t>(), *scales = in[SCALES].data<uint8_t>();
        const uint8_t *biases = in[BIASES].data<uint8_t>();
        float *y = out.data<float>();
        mx::cpu::get_command_encoder(stream()).dispatch([=, kernel = kernel, m = layout]() mutable {
            const bool threaded = n * inputs * outputs > WORTH_WAKING_THREADS;
            for (int64_t start = 0, end = 0; start < n; start = end) {
                while (end < n && (!experts || experts[end] == experts[start])) end++;
                const int64_t e = experts ? std::min<int64_t>(experts[start], last_expert) : 0;
                m.codes = codes + e * code_bytes;
                m.scales = scales + e * scale_bytes, m.biases = biases + e * scale_bytes;
                kernel(x + start * inputs, &m, y + start * outputs, end - start, threaded);
            }
        });
    }

    void eval_gpu(const Arrays &, mx::array &) override { throw std::logic_error(name()); }

    Arrays vjp(
        const Arrays &primals, const Arrays &cotangents, const std::vector<int> &wanted,
        const Arrays &
    ) override {
        if (wanted != std::vector<int>{X}) throw std::invalid_argument("packed weights are frozen");
        Arrays inputs = primals;
        inputs[X] = mx::astype(cotangents[0], mx::float32, stream());
        Quantized back = layout;
        back.transposed = !layout.transposed;
        return {of(inputs, stream(), kernel, back)};
    }

    const char *name() const override { return "QuantizedProduct"; }
};

}  // namespace

// Sets `out`, unless the arrays are not what the kernel takes them for.
extern "C" bool product(
    mx::array *out, const mx::array **given, Kernel kernel, int64_t group_size, int64_t bits
) {
    Arrays in;
    for (int i = 0; i < INPUTS; i++) in.push_back(*given[i]);
    const mx::array &x = in[X], &scales = in[SCALES];
    const mx::Dtype types[] = {mx::float32, mx::bfloat16, mx::float16, mx::uint8};
    const int64_t type = std::find(types, types + 4, scales.dtype()) - types;
    const int64_t rows = scales.shape(-2), columns = scales.shape(-1) * group_size;
    const bool fits =
        x.dtype() == mx::float32 && x.ndim() == 2 && x.shape(1) == columns &&
        (scales.ndim() == 2 || in[EXPERTS].nbytes() == sizeof(uint32_t) * x.shape(0)) &&
        (type < EXPONENT || (type == EXPONENT && bits == 4)) &&
        8 * in[WORDS].nbytes() == scales.size() * group_size * bits &&
        in[BIASES].nbytes() == scales.nbytes();
    const Quantized layout = {nullptr, nullptr, nullptr, rows, columns, bits, group_size, type, 0};
    if (fits) *out = Product::of(in, mx::default_stream(mx::Device::cpu), kernel, layout);
    return fits;
}
