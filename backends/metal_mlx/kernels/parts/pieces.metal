<# What every quantised kernel's header starts with. A format's own file gives `read_piece`,
   `place_of` and GAP, and the kernels know no more of it. #>
#define UNROLL _Pragma("clang loop unroll(full)")

// 32 weights of a row: two runs of 16, the second starting GAP weights after the first.
// A weight is its run's scale times its level, a byte, plus its run's offset.
struct Piece {
    uint4 levels[2];
    float2 scales;
    float2 offsets;
};

// Moves as a vector, but is aligned only as its elements are.
template <typename T, int COUNT>
struct Packed {
    T at[COUNT];
};

template <typename T>
METAL_FUNC float4 load4(const device T* from) {
    const Packed<T, 4> four = *((const device Packed<T, 4>*)from);
    return float4(float(four.at[0]), float(four.at[1]), float(four.at[2]), float(four.at[3]));
}

<% if format in ("q4_0", "q5_0", "q8_0", "q6_k") %>
// This format's blocks are only 2-byte aligned.
typedef Packed<ushort, 8> Bytes16;

METAL_FUNC uint word_of(ushort low, ushort high) {
    return as_type<uint>(ushort2(low, high));
}

METAL_FUNC uint4 words_of(Bytes16 bytes) {
    return uint4(word_of(bytes.at[0], bytes.at[1]), word_of(bytes.at[2], bytes.at[3]),
                 word_of(bytes.at[4], bytes.at[5]), word_of(bytes.at[6], bytes.at[7]));
}
<% else %>
typedef Packed<uint, 4> Bytes16;

METAL_FUNC uint4 words_of(Bytes16 bytes) {
    return uint4(bytes.at[0], bytes.at[1], bytes.at[2], bytes.at[3]);
}
<% endif %>

<% include "parts/" ~ format ~ ".metal" %>

// Each byte plus 1024. A byte under the exponent of 1024 is that half, so nothing is converted.
METAL_FUNC float4 raised(uint bytes) {
    const half2 even = as_type<half2>((bytes & 0x00ff00ffu) | 0x64006400u);
    const half2 odd = as_type<half2>(((bytes >> 8) & 0x00ff00ffu) | 0x64006400u);
    return float4(float(even.x), float(odd.x), float(even.y), float(odd.y));
}

// Weights 4 * quad to 4 * quad + 3 of a run, precise enough for activations of type T.
template <typename T>
METAL_FUNC float4 weights_of(const thread Piece& piece, int run, int quad) {
<% if format == "affine4" %>
    const float4 even = raised(piece.levels[run][quad / 2 * 2]);
    const float4 odd = raised(piece.levels[run][quad / 2 * 2 + 1]);
    const float4 levels = quad % 2 == 0 ? float4(even.x, odd.x, even.y, odd.y)
                                        : float4(even.z, odd.z, even.w, odd.w);
<% else %>
    const float4 levels = raised(piece.levels[run][quad]);
<% endif %>
    const float scale = piece.scales[run];
    const float offset = piece.offsets[run];
    // Taking the 1024 off the offset saves a step a weight, but may round more than a float may.
    if (sizeof(T) == 2) return fma(levels, float4(scale), float4(fma(-1024.0f, scale, offset)));
    return fma(levels - 1024.0f, float4(scale), float4(offset));
}
