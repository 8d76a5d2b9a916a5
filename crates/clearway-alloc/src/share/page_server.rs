//! Hands descriptors of exported pages to other processes of the same user.
//!
//! A descriptor cannot travel in a framework's pickled handle, and taking one from another process needs
//! the right to trace it, which containers withhold. So the exporter listens on an abstract Unix socket,
//! and the handle names that socket and a secret.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Weak;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

use crate::Allocator;

/// How long either side waits for the other.
const TIMEOUT: Duration = Duration::from_secs(60);

/// The socket's name, and then the secret.
pub(super) type ServerAddress = [u8; 32];

fn address(server: &ServerAddress) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(
        server[..16].iter().fold("clearway-".to_owned(), |name, byte| format!("{name}{byte:02x}")),
    )
}

fn set_timeouts(socket: &UnixStream) -> io::Result<()> {
    socket.set_read_timeout(Some(TIMEOUT)).and(socket.set_write_timeout(Some(TIMEOUT)))
}

/// Starts serving one device's exported pages, for as long as the process lives.
pub(super) fn start(allocator: Weak<Allocator>) -> io::Result<ServerAddress> {
    let mut server = ServerAddress::default();
    rustix::rand::getrandom(&mut server, rustix::rand::GetRandomFlags::empty())?;
    let listener = UnixListener::bind_addr(&address(&server)?)?;
    let is_ours = |socket: &UnixStream| {
        rustix::net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    };
    let listen = move || {
        for socket in listener.incoming() {
            match socket {
                // An importer that fails has its own error to report.
                Ok(socket) if is_ours(&socket) => {
                    let allocator = allocator.clone();
                    let _ = spawn(move || _ = serve(socket, &server, &allocator));
                }
                Ok(_) => {}
                // Descriptors have run out.
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    };
    spawn(listen).map(|()| server)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name("clearway pages".to_owned()).spawn(work).map(drop)
}

/// Answers each serial with one byte and a descriptor, or with the reason why not.
fn serve(mut socket: UnixStream, server: &ServerAddress, allocator: &Weak<Allocator>) -> io::Result<()> {
    set_timeouts(&socket)?;
    let (mut shown, mut serial) = (ServerAddress::default(), [0; 8]);
    socket.read_exact(&mut shown)?;
    while shown == *server
        && let Some(allocator) = allocator.upgrade()
    {
        socket.read_exact(&mut serial)?;
        let descriptor = match allocator.export_page(u64::from_le_bytes(serial)) {
            Ok(descriptor) => descriptor,
            Err(error) => return write!(socket, " {error}"),
        };
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::io::retry_on_intr(|| {
            rustix::net::sendmsg(&socket, &[IoSlice::new(b" ")], &mut control, SendFlags::NOSIGNAL)
        })?;
    }
    Ok(())
}

/// The importer's end.
#[derive(Debug)]
pub(super) struct Connection(UnixStream);

impl Connection {
    pub(super) fn open(server: &ServerAddress) -> io::Result<Self> {
        let mut socket = UnixStream::connect_addr(&address(server)?)?;
        set_timeouts(&socket).and_then(|()| socket.write_all(server)).map(|()| Self(socket))
    }

    pub(super) fn fetch(&mut self, serial: u64) -> io::Result<OwnedFd> {
        self.0.write_all(&serial.to_le_bytes())?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next()
            && let Some(descriptor) = descriptors.next()
        {
            return Ok(descriptor);
        }
        let mut reason = String::new();
        self.0.shutdown(std::net::Shutdown::Write)?;
        self.0.read_to_string(&mut reason)?;
        Err(io::Error::other(if reason.is_empty() { "no descriptor arrived".to_owned() } else { reason }))
    }
}
