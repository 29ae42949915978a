// Only `count` elements exist, and zeros stand for the rest.
template <typename T, typename Pointer>
METAL_FUNC float4 load_up_to4(Pointer from, int count) {
    if (count >= 4) return load4<T>(from);
    float4 values = float4(0.0f);
    UNROLL for (int i = 0; i < 3; i++) {
        if (i < count) values[i] = float(from[i]);
    }
    return values;
}
