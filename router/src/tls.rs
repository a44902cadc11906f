//! The cryptography behind the connections that the router opens.

/// Call before building a client. It may be called again.
pub(crate) fn install_provider() {
    // It fails only if a provider is installed already.
    #[allow(
        deprecated,
        reason = "the other provider is a large C library to build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
