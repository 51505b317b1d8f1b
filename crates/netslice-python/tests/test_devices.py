"""On a veth pair, in a namespace that the test makes."""

FLOOD = """
import netslice
graph = '''
links = ["source -> out"]
ports.out = "packet:eth0"
stages.source = { type = "gen", count = 200000 }
'''
with netslice.open("PORT,ring=256", timeout=0.5) as port:
    with netslice.run(toml=graph, duration=60) as sender:
        sender.wait()
    read = sum(len(batch) for batch in port)
    print(read > 0, port.account["missed"] > 0, read + port.account["missed"] == sender.stop()["sent"])
"""

SCAPY = """
import os
from netslice.scapy import Socket
from scapy.all import ARP, ICMP, IP, Ether, sendp, sniff
os.system("ip address add 198.18.0.2/24 dev eth1")
link = Ether(src="02:00:00:00:00:01", dst="ff:ff:ff:ff:ff:ff")
with Socket("PORT") as socket:
    answer = socket.sr1(link / ARP(pdst="198.18.0.2", psrc="198.18.0.1", hwsrc=link.src), timeout=30, verbose=0)
    print(answer.psrc)
    with Socket("eth1") as far:
        sendp(link / IP(src="198.18.0.1", dst="198.18.0.9") / ICMP(seq=(1, 3)), socket=socket, verbose=0)
        print(*(each.seq for each in sniff(opened_socket=far, lfilter=lambda it: ICMP in it, count=3, timeout=30)))
"""


def test_every_packet_of_a_flood_is_read_or_counted_as_missed(in_namespace):
    for port in ("eth1", "xdp:eth1"):
        assert in_namespace(FLOOD.replace("PORT", port)) == "True True True\n"


def test_scapy_asks_sends_and_sniffs(in_namespace):
    for port in ("eth0", "xdp:eth0"):
        assert in_namespace(SCAPY.replace("PORT", port)) == "198.18.0.2\n1 2 3\n"
