// Fours that lie `stride` apart. Away from the row's end no branch comes between the loads.
template <int QUADS, typename T, typename Pointer>
METAL_FUNC void load_step(thread float4* values, Pointer from, int stride, int count) {
    if (count >= (QUADS - 1) * stride + 4) {
        UNROLL for (int i = 0; i < QUADS; i++) values[i] = load4<T>(from + i * stride);
    } else {
        UNROLL for (int i = 0; i < QUADS; i++) {
            values[i] = load_up_to4<T>(from + i * stride, count - i * stride);
        }
    }
}
