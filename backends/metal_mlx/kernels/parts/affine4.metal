// MLX's 4 bits: scale * nibble + bias, with the nibbles in order. So of eight weights, one word of
// levels has the even ones and the next the odd ones.
<% include "parts/in_order.metal" %>

METAL_FUNC uint4 load_words(const device uint* from) {
    return words_of(*((const device Bytes16*)from));
}

// MLX passes an input of under 8 elements as `constant`.
METAL_FUNC uint4 load_words(const constant uint* from) {
    return uint4(from[0], from[1], from[2], from[3]);
}

template <typename Pointer>
METAL_FUNC Piece read_piece(Pointer row, uint index, float scale, float offset) {
    const uint4 nibbles = load_words(row + 4 * index);
    Piece piece;
    piece.levels[0] = uint4(nibbles.x, nibbles.x >> 4, nibbles.y, nibbles.y >> 4) & 0x0f0f0f0fu;
    piece.levels[1] = uint4(nibbles.z, nibbles.z >> 4, nibbles.w, nibbles.w >> 4) & 0x0f0f0f0fu;
    piece.scales = float2(scale);
    piece.offsets = float2(offset);
    return piece;
}
