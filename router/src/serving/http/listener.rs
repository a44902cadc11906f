//! Opens the ports and accepts connections.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket};

use super::state::closing;
use super::{AppState, Middleware, connection, probes};
use crate::serving::{ServerConfig, SetupError};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// Linux's usual ceiling. Shells start at 1,024, which is as many connections.
const WANTED_FILES: u64 = 1 << 20;
const FEW_FILES: u64 = 8192;

/// Starts serving the app, and returns the address of its main port.
pub(crate) fn listen(
    app: &Arc<AppState>,
    middleware: &Arc<Middleware>,
    config: &ServerConfig,
) -> Result<SocketAddr, SetupError> {
    let timeout = config.client_timeout;
    if timeout.is_zero() {
        return Err(SetupError("--client-timeout must be more than 0.".into()));
    }
    raise_file_limit();
    let (listener, address) = bind(&config.hostname, config.port, "--port")?;
    // The main port already serves `/metrics`, so it needs no second listener.
    let metrics_port = config
        .prometheus_port
        .filter(|&port| port != address.port());
    if let Some(port) = metrics_port {
        let (listener, address) = bind(&config.hostname, port, "--prometheus-port")?;
        let routes = probes::metrics_route().with_state(app.clone());
        tokio::spawn(accept(listener, app.clone(), timeout, move || {
            routes.clone()
        }));
        tracing::info!("Metrics at http://{address}/metrics");
    }
    let (current, while_loading) = (app.clone(), middleware.wrap(Router::new()));
    let routes = move || current.routes().unwrap_or(&while_loading).clone();
    tokio::spawn(accept(listener, app.clone(), timeout, routes));
    tracing::info!("Listening on http://{address}");
    Ok(address)
}

fn raise_file_limit() {
    match rlimit::increase_nofile_limit(WANTED_FILES) {
        Ok(limit) if limit >= FEW_FILES => {}
        Ok(limit) => tracing::warn!(
            "Only {limit} files may be open, and each connection takes one. Raise `ulimit -Hn`"
        ),
        Err(error) => tracing::warn!("Cannot raise the limit on open files: {error}"),
    }
}

fn bind(hostname: &str, port: u16, flag: &str) -> Result<(TcpListener, SocketAddr), SetupError> {
    let open = || {
        let addresses = (hostname.trim_matches(['[', ']']), port).to_socket_addrs()?;
        // If `localhost` has an IPv4 and an IPv6 address, prefer the one that every client tries.
        let address = addresses.min_by_key(SocketAddr::is_ipv6);
        let listener = open(address.ok_or(io::ErrorKind::AddrNotAvailable)?)?;
        listener.local_addr().map(|address| (listener, address))
    };
    open().map_err(|error| {
        SetupError(match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!("Port {port} is already in use. Stop what holds it, or change {flag}.")
            }
            io::ErrorKind::PermissionDenied => {
                format!("This user may not listen on port {port}. Set {flag} to 1024 or above.")
            }
            _ => format!(
                "Cannot listen on {hostname:?}: {error}. Set --hostname to an address of this \
                 machine, or to 0.0.0.0 for all of them."
            ),
        })
    })
}

/// Accepted sockets inherit the options set here.
fn open(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    // The other options are optional, because some sandboxed kernels lack them.
    let options = SockRef::from(&socket);
    // Finds a client whose machine vanished while it waited for a whole answer.
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(30));
    let _ = options.set_tcp_keepalive(&probes.with_interval(Duration::from_secs(5)));
    // Otherwise the kernel would hold megabytes for each reader that has stalled.
    #[cfg(target_os = "linux")]
    let _ = options.set_tcp_notsent_lowat(128 << 10);
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn accept(
    listener: TcpListener,
    app: Arc<AppState>,
    timeout: Duration,
    routes: impl Fn() -> Router + Clone + Send + Sync + 'static,
) {
    let mut phase = app.watch();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = closing(&mut phase) => return,
        };
        match accepted {
            Ok((stream, _)) => {
                tokio::spawn(connection::serve(
                    stream,
                    routes.clone(),
                    timeout,
                    app.watch(),
                ));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            // Most likely out of file descriptors. Clients wait in the backlog meanwhile.
            Err(error) => {
                tracing::warn!("Cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        }
    }
}
