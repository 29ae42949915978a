// What a decoder puts before and after a product. The numbers are places in NORMS and ACTIVATIONS.
#define IS_RMS(norm) (norm == 1 || norm == 2)
#define IS_LAYER(norm) (norm == 3)

// A row's mean and 1 / deviation, by a whole simdgroup. Two passes survive a mean that dwarfs it.
template <typename Pointer>
METAL_FUNC float2 moments_of(Pointer row, int k, float eps, uint lane) {
    float total = 0.0f, squares = 0.0f;
    for (uint p = lane; p < uint(k); p += 32) total += float(row[p]);
    const float mean = simd_sum(total) / k;
    for (uint p = lane; p < uint(k); p += 32) {
        const float apart = float(row[p]) - mean;
        squares += apart * apart;
    }
    return float2(mean, rsqrt(simd_sum(squares) / k + eps));
}

// An RMS norm's divisor is left out: it is the same for all of a sum, and is known only at its end.
template <int NORM>
METAL_FUNC float4 normed(float4 values, float2 moments, float4 weight, float4 bias) {
    if (IS_LAYER(NORM)) return (values - moments.x) * moments.y * weight + bias;
    return NORM == 0 ? values : values * (NORM == 2 ? weight + 1.0f : weight);
}

template <int ACTIVATION>
METAL_FUNC float activated(float x) {
    if (ACTIVATION == 1) return x / (1.0f + fast::exp(-x));
    if (ACTIVATION == 2) {
        // Metal has no erf. This is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
        const float t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * abs(x));
        const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
        const float series = t * (0.254829592f + t * (-0.284496736f + t * high));
        const float tail = 0.5f * series * precise::exp(-0.5f * x * x);
        return x * (x < 0.0f ? tail : 1.0f - tail);
    }
    if (ACTIVATION == 3) {
        return x / (1.0f + fast::exp(-1.5957691216f * x * (1.0f + 0.044715f * x * x)));
    }
    return ACTIVATION == 4 && x < 0.0f ? 0.0f : x;
}
