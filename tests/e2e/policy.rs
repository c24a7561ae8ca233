//! Guards, deadlines and room, which every command shares.
