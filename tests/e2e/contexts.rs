//! Suspends that keep the contexts.
