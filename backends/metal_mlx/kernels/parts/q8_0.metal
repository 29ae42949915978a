// Q8_0: scale * signed byte. Flipping a byte's top bit adds 128.
struct Block {
    half scale;
    Bytes16 bytes[2];
};

<% include "parts/in_order.metal" %>

METAL_FUNC Piece read_piece(const device uint8_t* row, uint index) {
    const Block block = ((const device Block*)row)[index];
    Piece piece;
    piece.levels[0] = words_of(block.bytes[0]) ^ 0x80808080u;
    piece.levels[1] = words_of(block.bytes[1]) ^ 0x80808080u;
    piece.scales = float2(float(block.scale));
    piece.offsets = -128.0f * piece.scales;
    return piece;
}
