//! The preload answers as the driver does.
