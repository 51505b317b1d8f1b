"""Batches and flows from capture files, beside scapy and dpkt."""

import gc
import ipaddress
from collections import Counter
from pathlib import Path

import dpkt
import netslice
import pytest
from netslice.scapy import Socket
from scapy.all import rdpcap, sniff


def read(name):
    with netslice.open(name) as port:
        return list(port)


def test_frames_and_columns_are_those_that_scapy_wrote(capture, packets):
    (batch,) = read(capture)
    gc.collect()
    assert list(batch) == [bytes(packet) for packet in packets]
    assert (batch[-1], batch[1:3]) == (bytes(packets[-1]), list(batch)[1:3])
    assert batch.length.tolist() == [len(packet) for packet in packets]
    assert batch.time_ns.tolist() == [int(packet.time) * 10**9 for packet in packets]
    assert batch.ip_version.tolist() == [4, 6, 0, 4, 4, 4, 4]
    assert batch.protocol.tolist() == [6, 17, 0, 1, 17, 17, 6]
    assert batch.dst_port.tolist() == [80, 6, 0, 0, 8, 0, 80]
    assert batch.is_fragment.tolist() == [False] * 4 + [True, True, False]
    assert batch.ether_type[:3].tolist() == [0x0800, 0x86DD, 0x0806]
    first, second = batch.headers[:2]
    assert (first["ttl"], first["traffic_class"], first["tcp_flags"]) == (9, 184, 18)
    assert (second["ttl"], second["vlan"]) == (7, 5)
    assert batch[0][first["payload_offset"] :][: first["payload_length"]] == b"hello"
    assert str(ipaddress.ip_address(int(batch.dst_ip4[0]))) == "198.19.0.1"
    assert str(ipaddress.ip_address(batch.src_ip[1].tobytes())) == "2001:db8::1"
    with pytest.raises(IndexError):
        batch[7]
    with pytest.raises(ValueError, match="read-only"):
        batch.length[0] = 1


def test_a_snap_length_shortens_the_bytes_but_not_the_length(tmp_path, packets):
    with netslice.open(f"pcap:{tmp_path}/cut.pcap,write,snap=96") as port:
        port.send(packets[1])
    (batch,) = read(f"pcap:{tmp_path}/cut.pcap")
    assert (batch[0], batch.length[0], batch.dst_port[0]) == (bytes(packets[1])[:96], len(packets[1]), 6)


def test_flows_add_up_as_with_dpkt_on_the_corpus(corpus):
    path = Path(corpus, "tcpreplay/test.pcap")
    expected = Counter()
    with path.open("rb") as file:
        for _, frame in dpkt.pcap.Reader(file):
            link = dpkt.ethernet.Ethernet(frame)
            if isinstance(link.data, (dpkt.ip.IP, dpkt.ip6.IP6)) and not hasattr(link, "mpls_labels"):
                ip = link.data
                ends = [str(ipaddress.ip_address(address)) for address in (ip.src, ip.dst)]
                ports = (ip.data.sport, ip.data.dport) if ip.p in (6, 17) else (0, 0)
                expected[(*ends, ip.p, *ports)] += len(frame)
    flows = netslice.Flows()
    for batch in read(f"pcap:{path},loop=30"):
        numbers = flows.add(batch)
        assert ((numbers == 0) == (batch.ip_version == 0)).all()
    assert flows.bytes() == {key: 30 * total for key, total in expected.items()}
    assert len(flows) == len(expected) > 20


def test_what_is_sent_to_a_file_is_read_back_by_scapy(tmp_path, packets):
    with netslice.open(f"pcap:{tmp_path}/out.pcap,write") as port:
        assert port.send(packets[0]) == 1
        assert port.send(bytearray(bytes(packets[1]))) == 1
        assert port.send(iter(packets[2:])) == len(packets) - 2
        for wrong in (60, "text", [None]):
            with pytest.raises(TypeError, match="a frame is bytes"):
                port.send(wrong)
        with pytest.raises(netslice.Error, match="a frame has 5 bytes"):
            port.send([packets[0], b"short"])
    assert [bytes(each) for each in rdpcap(str(tmp_path / "out.pcap"))] == [bytes(each) for each in packets]
    assert port.account["sent"] == len(packets)


def test_scapy_sniffs_a_file_to_its_end(capture, packets):
    with Socket(capture) as socket:
        sniffed = sniff(opened_socket=socket)
    assert [(bytes(each), each.time) for each in sniffed] == [(bytes(each), each.time) for each in packets]


def test_errors_name_their_cause(tmp_path, capture):
    with pytest.raises(netslice.Error, match=r"absent\.pcap"):
        netslice.open(f"pcap:{tmp_path}/absent.pcap")
    with netslice.open(capture) as port:
        port.receive()
        with pytest.raises(EOFError):
            port.receive()
    with pytest.raises(netslice.Error, match="it is closed"):
        port.receive()
