// One simdgroup's columns of a fused layer, from `left` on. Each pointer has a type of its own,
// because MLX passes an input of under 8 elements as `constant`.
template <typename T, int ROWS, int STREAMS, int NORM, bool BIASED, int ACTIVATION, bool GATED,
          bool ADDED, typename X, typename W, typename B, typename R, typename N, typename M>
METAL_FUNC void fused_columns(device T* y, X x, W w, W w_up, B bias, B bias_up, R residual,
                              N norm_weight, M norm_bias, float eps, uint n, int k, uint left,
                              uint lane) {
    constexpr int EACH = GATED ? 2 : 1;  // Rows of weights for a column of the output.

    float sums[ROWS * STREAMS], squares[ROWS];
    float2 moments[ROWS];
    UNROLL for (int i = 0; i < ROWS * STREAMS; i++) sums[i] = 0.0f;
    UNROLL for (int i = 0; i < ROWS; i++) {
        squares[i] = 0.0f;
        moments[i] = IS_LAYER(NORM) ? moments_of(x + size_t(i) * k, k, eps, lane) : float2(0.0f);
    }
    // Columns past the edge repeat the last one, and are not stored.
    size_t starts[STREAMS];
    UNROLL for (int j = 0; j < STREAMS; j++) starts[j] = size_t(min(left + j / EACH, n - 1)) * k;

    // Unrolled, the first pass has whole fours and no branch. The second takes what is over.
    const uint whole = k / 4 * 4;
    UNROLL for (int pass = 0; pass < 2; pass++) {
        const int count = pass == 0 ? 4 : k % 4;
        const uint end = pass == 0 ? whole : uint(k);
        for (uint p = pass * whole + 4 * lane; p < end; p += 4 * 32) {
            float4 weights[STREAMS];
            UNROLL for (int j = 0; j < STREAMS; j++) {
                weights[j] = load_up_to4<T>((j % EACH == 0 ? w : w_up) + starts[j] + p, count);
            }
            const float4 gain = NORM ? load_up_to4<T>(norm_weight + p, count) : float4(0.0f);
            const float4 shift = IS_LAYER(NORM) ? load_up_to4<T>(norm_bias + p, count) : gain;
            UNROLL for (int i = 0; i < ROWS; i++) {
                const float4 raw = load_up_to4<T>(x + size_t(i) * k + p, count);
                if (IS_RMS(NORM)) squares[i] += dot(raw, raw);
                const float4 values = normed<NORM>(raw, moments[i], gain, shift);
                UNROLL for (int j = 0; j < STREAMS; j++) {
                    sums[i * STREAMS + j] += dot(values, weights[j]);
                }
            }
        }
    }

    UNROLL for (int i = 0; i < ROWS; i++) {
        const float scale = IS_RMS(NORM) ? rsqrt(simd_sum(squares[i]) / k + eps) : 1.0f;
        UNROLL for (int j = 0; j < STREAMS; j += EACH) {
            const float first = simd_sum(sums[i * STREAMS + j]) * scale;
            const float up = GATED ? simd_sum(sums[i * STREAMS + j + EACH - 1]) * scale : 0.0f;
            const uint col = left + j / EACH;
            if (lane == 0 && col < n) {
                float result = activated<ACTIVATION>(BIASED ? first + float(bias[col]) : first);
                if (GATED) result *= BIASED ? up + float(bias_up[col]) : up;
                if (ADDED) result += float(residual[size_t(i) * n + col]);
                y[size_t(i) * n + col] = T(result);
            }
        }
    }
}
