//! Hands a group's id from rank 0 to the others, over TCP. No data of a collective passes here.
//!
//! A rank sends a greeting of 24 bytes: a tag with the version, a token for the run and the group, and its rank.
//! Rank 0 answers with the tag and the id, and so knows which ranks are absent.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use crate::fault::{Fault, Roster, Watch};
use crate::nccl::UniqueId;
use crate::split::fingerprint;

const TAG: [u8; 8] = *b"clearwy1";
const CONNECT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(50);

type Greeting = [[u8; 8]; 3];

pub(crate) struct Meeting<'a> {
    pub host: &'a str,
    pub port: u16,
    pub run: &'a str,
    pub roster: &'a Roster,
    pub watch: Watch<'a>,
}

/// Adds what has arrived to `bytes`, up to `len` in all. It returns whether that is the end: they are all there, or
/// the peer has hung up.
fn try_read(stream: &TcpStream, bytes: &mut Vec<u8>, len: usize) -> bool {
    let read = stream.take((len - bytes.len()) as u64).read_to_end(bytes);
    !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

impl Meeting<'_> {
    fn greeting(&self, rank: u64) -> Greeting {
        let token = fingerprint(&format!("{}/{}/{}", self.run, self.roster.name, self.roster.size()));
        [TAG, token.to_le_bytes(), rank.to_le_bytes()]
    }

    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        Ok((self.host.trim_matches(['[', ']']), self.port).to_socket_addrs()?.collect())
    }

    /// A name may resolve to one address here and to another elsewhere, so for a name it listens on all.
    fn listen(&self) -> io::Result<TcpListener> {
        let addresses = self.addresses()?;
        let is_exact =
            self.host == "localhost" || self.host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let on_all = || {
            let all = if addresses.iter().any(SocketAddr::is_ipv4) {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED)
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            TcpListener::bind((all, self.port))
        };
        let listener = match is_exact.then(|| TcpListener::bind(&addresses[..])) {
            Some(Err(error)) if error.kind() == ErrorKind::AddrNotAvailable => on_all(),
            exact => exact.unwrap_or_else(on_all),
        }?;
        listener.set_nonblocking(true).map(|()| listener)
    }

    /// Rank 0's part. It **blocks** until every other rank has asked.
    pub(crate) fn hand_out(&self, id: &UniqueId) -> Result<(), Fault> {
        let listener = self.listen().map_err(|error| {
            Fault::Library(format!(
                "listening at {}:{} failed: {error}. Check MASTER_ADDR, or set CLEARWAY_RENDEZVOUS_PORT to a free port",
                self.host, self.port
            ))
        })?;
        let (mut callers, mut served) = (Vec::new(), vec![false; self.roster.size()]);
        served[0] = true;
        let outcome = self.watch.until(|| {
            let accepted = std::iter::from_fn(|| listener.accept().ok()).take(1024);
            let accepted = accepted.map(|caller| (caller.0, Vec::new()));
            callers.extend(accepted.filter(|(caller, _)| caller.set_nonblocking(true).is_ok()));
            callers.retain_mut(|(caller, greeting)| {
                let has_ended = try_read(caller, greeting, size_of::<Greeting>());
                if let Some(rank) = greeting.last_chunk().copied().map(u64::from_le_bytes)
                    && greeting == self.greeting(rank).as_flattened()
                    && let Some(served @ false) = served.get_mut(rank as usize)
                {
                    *served = caller.write_all(&[&TAG[..], id].concat()).is_ok();
                }
                !has_ended
            });
            Ok(served.iter().all(|&served| served))
        });
        outcome.map_err(|fault| fault.blaming(|| (0..served.len()).filter(|&rank| !served[rank]).collect()))
    }

    /// The part of every other rank. It **blocks** until rank 0 has answered.
    pub(crate) fn ask(&self) -> Result<UniqueId, Fault> {
        loop {
            let left = self.watch.left(|| vec![0])?;
            // Rank 0 may not have started yet, and its name may not resolve until it has.
            for address in self.addresses().unwrap_or_default() {
                if let Some(id) = self.ask_at(address, left.min(CONNECT))? {
                    return Ok(id);
                }
            }
            std::thread::sleep(RETRY.min(left));
        }
    }

    fn ask_at(&self, address: SocketAddr, most_wait: Duration) -> Result<Option<UniqueId>, Fault> {
        let greet = |mut stream: TcpStream| {
            // While nobody listens, the system can give us that very port, and connect it to itself.
            if stream.local_addr()? == address {
                return Err(ErrorKind::ConnectionRefused.into());
            }
            stream.write_all(self.greeting(self.roster.rank as u64).as_flattened())?;
            stream.set_nonblocking(true).map(|()| stream)
        };
        let Ok(stream) = TcpStream::connect_timeout(&address, most_wait).and_then(greet) else {
            return Ok(None);
        };
        let mut answer = Vec::new();
        let ended =
            self.watch.until(|| Ok(try_read(&stream, &mut answer, TAG.len() + size_of::<UniqueId>())));
        ended.map_err(|fault| fault.blaming(|| vec![0]))?;
        Ok(answer.strip_prefix(&TAG).and_then(|id| id.try_into().ok()))
    }
}
