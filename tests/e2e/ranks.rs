//! Jobs of several ranks.
