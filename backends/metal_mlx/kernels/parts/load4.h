// Moves as a vector, but is aligned only as its elements are: a row may start anywhere.
template <typename T>
struct Packed4 {
    T x, y, z, w;
};

template <typename T>
METAL_FUNC float4 load4(const device T* from) {
    const Packed4<T> four = *((const device Packed4<T>*)from);
    return float4(float(four.x), float(four.y), float(four.z), float(four.w));
}

// MLX passes an input of under 8 elements as `constant`.
template <typename T>
METAL_FUNC float4 load4(const constant T* from) {
    return float4(float(from[0]), float(from[1]), float(from[2]), float(from[3]));
}
