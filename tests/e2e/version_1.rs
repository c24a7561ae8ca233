//! Jobs from a version-1 store.
