// MLX's 8 bits: scale * byte + bias.
<% include "parts/in_order.metal" %>

METAL_FUNC Piece read_piece(const device uint* row, uint index, float scale, float offset) {
    const device Bytes16* bytes = (const device Bytes16*)row + 2 * index;
    Piece piece;
    piece.levels[0] = words_of(bytes[0]);
    piece.levels[1] = words_of(bytes[1]);
    piece.scales = float2(scale);
    piece.offsets = float2(offset);
    return piece;
}
