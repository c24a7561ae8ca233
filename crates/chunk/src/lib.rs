//! The model of a chunk, and the interface to wherever chunks live.
