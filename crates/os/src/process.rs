//! What `/proc` says about processes.
