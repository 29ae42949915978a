template <typename T>
METAL_FUNC void store_up_to4(device T* to, int count, float4 values) {
    if (count >= 4) {
        const Packed4<T> four = {T(values.x), T(values.y), T(values.z), T(values.w)};
        *((device Packed4<T>*)to) = four;
    } else {
        UNROLL for (int i = 0; i < 3; i++) {
            if (i < count) to[i] = T(values[i]);
        }
    }
}
