//! The name of a port with its options: `KIND:NAME[,key=value…]`.

mod parse;

use super::Cable;
use super::pcap::FileSpec;
use super::peer::PeerSpec;
use super::source::{Feed, SourceFn};
use super::udp::UdpSpec;
use crate::files::FileUse;
use crate::{Error, Result};
use parse::without_secret;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A bare device name, which gets the best back end that works.
    Best,
    Xdp,
    Packet,
    Tap,
    Host,
    Udp,
    Pcap,
    Null,
    Pipe,
    Memif,
    Channel,
    /// The holder's end of the channels of another port.
    Share,
    Source,
    Simulated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum XdpMode {
    ZeroCopy,
    Copy,
    Generic,
}

impl XdpMode {
    const ALL: [XdpMode; 3] = [XdpMode::ZeroCopy, XdpMode::Copy, XdpMode::Generic];

    pub fn name(self) -> &'static str {
        match self {
            XdpMode::ZeroCopy => "zero-copy",
            XdpMode::Copy => "copy",
            XdpMode::Generic => "generic",
        }
    }
}

/// The name of a port, such as `eth0`, `xdp:eth0,mode=copy` or `null:`. See `docs/ports.md`.
#[derive(Clone)]
pub struct PortSpec {
    text: String,
    pub(super) kind: Kind,
    pub(super) name: String,
    pub(super) mode: Option<XdpMode>,
    pub(super) ring: Option<usize>,
    pub(super) busy_poll: bool,
    /// The pinned XSKMAP of an XDP program that is not ours.
    pub(super) map: Option<PathBuf>,
    pub(super) promiscuous: bool,
    pub(super) filter: Option<String>,
    pub(super) claim: Option<String>,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) mac: Option<netslice_wire::Mac>,
    pub(super) file: FileSpec,
    pub(super) peer: PeerSpec,
    pub(super) udp: UdpSpec,
    pub(super) source: Option<SourceFn>,
    pub(super) cable: Option<Arc<Cable>>,
    pub(super) namespace: Option<crate::kernel::Namespace>,
    pub(super) size: usize,
    pub(super) flows: usize,
    pub(super) frames: Option<Arc<[Vec<u8>]>>,
}

impl PortSpec {
    /// A `null:` port that receives `frames`, in order and over and over. With none it is silent.
    pub fn null(frames: impl IntoIterator<Item = Vec<u8>>) -> Self {
        PortSpec {
            frames: Some(frames.into_iter().collect()),
            ..Self::new("null:", Kind::Null, "")
        }
    }

    /// A port that receives what `run` sends to its [`Feed`]. `run` gets a thread of its own, and
    /// may block. Like a file it loses nothing, and the run ends when it returns.
    ///
    /// ```
    /// let ten = netslice::PortSpec::source("ten", |feed| (0..10).try_for_each(|_| feed.send(&[0; 60])));
    /// let graph = netslice::Graph::new().port("ten", ten).port("out", "null:".parse()?);
    /// let finished = graph.link("ten -> out").start(&Default::default())?.wait()?;
    /// assert_eq!(finished.summary.account.sent, 10);
    /// # Ok::<(), netslice::Error>(())
    /// ```
    pub fn source(name: &str, run: impl FnOnce(&mut Feed) -> Result<()> + Send + 'static) -> Self {
        let source: SourceFn = Arc::new(Mutex::new(Some(Box::new(run))));
        PortSpec { source: Some(source), ..Self::new(name, Kind::Source, name) }
    }

    /// A port of a harness that has no real counterpart.
    pub(crate) fn simulated(name: &str, cable: Arc<Cable>) -> Self {
        let mac = cable.settings.mac;
        PortSpec { cable: Some(cable), mac, ..Self::new(name, Kind::Simulated, name) }
    }

    /// The port of a harness that stands in for this one. It keeps its name, `filter=` and `addr=`.
    pub(crate) fn replaced_by(&self, cable: Arc<Cable>) -> Self {
        PortSpec {
            filter: self.filter.clone(),
            addresses: self.addresses.clone(),
            ..Self::simulated(&self.text, cable)
        }
    }

    /// The address that `mac=` gives.
    pub(crate) fn mac(&self) -> Option<netslice_wire::Mac> {
        self.mac
    }

    /// The port for the channels that this one offers with `share=`.
    pub(crate) fn hub(&self) -> Option<Self> {
        let path = self.peer.share.as_ref()?.display().to_string();
        let peer = PeerSpec { share: None, ..self.peer.clone() };
        Some(PortSpec { peer, ..Self::new(&format!("share:{path}"), Kind::Share, &path) })
    }

    fn new(text: &str, kind: Kind, name: &str) -> Self {
        PortSpec {
            text: without_secret(text),
            kind,
            name: name.into(),
            mode: None,
            ring: None,
            busy_poll: false,
            map: None,
            promiscuous: true,
            filter: None,
            claim: None,
            addresses: Vec::new(),
            mac: None,
            file: FileSpec::default(),
            peer: PeerSpec::default(),
            udp: UdpSpec::default(),
            source: None,
            cable: None,
            namespace: None,
            size: 64,
            flows: 1,
            frames: None,
        }
    }

    /// A `pcap:` port that reads `path`, whatever characters it has. `-` is a standard stream.
    pub fn pcap(path: impl Into<PathBuf>) -> Self {
        let file = FileSpec { path: path.into(), ..FileSpec::default() };
        PortSpec {
            file: file.clone(),
            ..Self::new(&format!("pcap:{}", file.path.display()), Kind::Pcap, "")
        }
    }

    /// Sets an option as `,key=value` would, but leaves the port's name as it is.
    pub fn with(mut self, key: &str, value: impl fmt::Display) -> Result<Self> {
        self.set(key, &value.to_string())?;
        Ok(self)
    }

    /// Creates a `tap:` in `namespace`. Its MTU and state are then not followed, and each flow that
    /// its host sends stays on one queue.
    #[doc(hidden)]
    pub fn inside(self, namespace: &crate::kernel::Namespace) -> Result<Self> {
        match self.kind {
            Kind::Tap => Ok(PortSpec { namespace: Some(namespace.clone()), ..self }),
            _ => Err(Error::new(&self, "only a tap: can be in another namespace")),
        }
    }

    /// Whether `text` starts with a kind of port, such as `xdp:`. A device's name, or one that
    /// another library gives a meaning to, does not.
    #[doc(hidden)]
    pub fn has_kind(text: &str) -> bool {
        text.split_once(':').is_some_and(|(kind, _)| Kind::named(kind).is_some())
    }

    /// The existing network device that this port uses, if any.
    pub fn device(&self) -> Option<&str> {
        let has_device =
            matches!(self.kind, Kind::Best | Kind::Xdp | Kind::Packet | Kind::Host | Kind::Udp);
        (has_device && !self.is_any_device()).then_some(&self.name)
    }

    /// Whether it is on all devices at once, which tcpdump also calls `any`.
    pub(crate) fn is_any_device(&self) -> bool {
        matches!(self.kind, Kind::Best | Kind::Packet | Kind::Udp) && self.name == "any"
    }

    /// Whether the port may get a packet socket that strips link headers.
    pub(super) fn may_be_cooked(&self) -> bool {
        matches!(self.kind, Kind::Best | Kind::Packet)
    }

    /// `udp:any`, which sends datagrams by the host's routes.
    pub fn udp_sender() -> Self {
        Self::new("udp:any", Kind::Udp, "any")
    }

    /// The addresses of its `addr=` options.
    pub fn answers_for(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether this is a `packet:` port.
    #[doc(hidden)]
    pub fn is_packet_socket(&self) -> bool {
        self.kind == Kind::Packet
    }

    /// Whether this is a `udp:` port.
    #[doc(hidden)]
    pub fn is_udp_socket(&self) -> bool {
        self.kind == Kind::Udp
    }

    /// Whether this is a device's name with no kind of port and no option.
    #[doc(hidden)]
    pub fn is_bare_name(&self) -> bool {
        self.kind == Kind::Best && self.text == self.name
    }

    /// The name of the device, if this is a `tap:` port.
    #[doc(hidden)]
    pub fn tap(&self) -> Option<&str> {
        (self.kind == Kind::Tap).then_some(&self.name)
    }

    /// The expression that `filter=` gives.
    #[doc(hidden)]
    pub fn filter(&self) -> Option<&str> {
        self.filter.as_deref()
    }

    /// Whether this port writes a capture to standard output.
    pub(crate) fn writes_standard_output(&self) -> bool {
        let standard = FileUse::standard_output("standard output");
        self.file.write && self.file.file_use(&self.text).check_beside(&standard).is_err()
    }

    /// The file that is read or written, if this is a `pcap:` port.
    #[doc(hidden)]
    pub fn file_use(&self) -> Option<FileUse> {
        (self.kind == Kind::Pcap).then(|| self.file.file_use(&self.text))
    }

    /// Whether the port gets its device's frames before the host's stack does.
    pub(super) fn takes_from_wire(&self) -> bool {
        matches!(self.kind, Kind::Best | Kind::Xdp | Kind::Packet)
    }

    pub(crate) fn is_in_kernel(&self) -> bool {
        self.device().is_some() || self.is_any_device() || self.kind == Kind::Tap
    }

    /// Whether something outside the process sets the port's pace.
    pub(crate) fn is_live(&self) -> bool {
        !matches!(self.kind, Kind::Pcap | Kind::Null)
    }

    /// Refuses two ports that conflict. `same_device` says that their devices have the same
    /// ifindex.
    pub(crate) fn check_beside(&self, earlier: &PortSpec, same_device: bool) -> Result<()> {
        // A device has the wire's side, the host's side, and the host's sockets behind that.
        let place = |spec: &PortSpec| (spec.kind == Kind::Host, spec.kind == Kind::Udp);
        if same_device && place(self) == place(earlier) {
            Err(Error::new(self, "the device is named twice").fix("name each one once"))
        } else if let (Some(ours), Some(theirs)) = (self.file_use(), earlier.file_use()) {
            ours.check_beside(&theirs)
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for PortSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.text)
    }
}

impl fmt::Debug for PortSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, out)
    }
}
