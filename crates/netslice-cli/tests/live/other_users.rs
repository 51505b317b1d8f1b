//! What other local users can and cannot reach.
