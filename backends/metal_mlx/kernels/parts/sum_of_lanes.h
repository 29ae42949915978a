// Over each WIDTH neighbouring lanes, or the whole simdgroup if that is fewer.
template <int WIDTH>
METAL_FUNC float sum_of_lanes(float value) {
    if (WIDTH >= 32) return simd_sum(value);
    UNROLL for (ushort apart = 1; apart < WIDTH; apart *= 2) {
        value += simd_shuffle_xor(value, apart);
    }
    return value;
}
