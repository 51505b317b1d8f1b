//! The gateway's protections, while the host changes under it.
