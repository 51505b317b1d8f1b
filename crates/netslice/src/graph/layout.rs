//! A checked graph in the form that the engine runs: numbers in place of names.

use super::links::{Edge, End};
use super::{Graph, Mapping};
use crate::frame::PoolSize;
use crate::port::Intake;
use crate::{Error, Needs, Offloads, Replication, Result};

/// Buffers for the frames of one thread that are on their way to others.
const IN_TRANSIT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Port(usize),
    Stage { node: usize, input: usize, handed: bool },
}

/// Somewhere that frames can be sent. Several edges may share one.
pub struct Inlet {
    pub target: Target,
    /// The ports whose frames can get here.
    pub origins: Vec<usize>,
}

pub struct LaidEdge {
    /// Its ends, such as `filter.1` and `out`.
    pub names: [String; 2],
    pub from: End,
    pub inlet: usize,
    /// What its end can take, where its start may send more.
    pub adapts_to: Option<Offloads>,
}

pub struct LaidNode {
    pub name: String,
    pub kind: String,
    pub needs: Needs,
    pub inputs: usize,
    /// The edge of each output.
    pub edges: Vec<usize>,
    /// The inlet for frames handed off while serving input 0. Those for the others follow.
    pub handed: usize,
}

pub struct Layout {
    /// The name of each port, and the edge that leaves it. Inlet *n* is port *n*.
    pub ports: Vec<(String, Option<usize>)>,
    pub nodes: Vec<LaidNode>,
    pub edges: Vec<LaidEdge>,
    pub inlets: Vec<Inlet>,
    /// The stages, each after those that send to it, as far as cycles allow.
    pub order: Vec<usize>,
    lone: bool,
}

impl Layout {
    pub(super) fn new(
        graph: &Graph,
        edges: &[Edge],
        needs: impl Iterator<Item = Needs>,
    ) -> Result<Self> {
        let leaving = |end| edges.iter().position(|edge| edge.from == end);
        let mut targets: Vec<_> = (0..graph.ports.len()).map(Target::Port).collect();
        let mut nodes = Vec::new();
        let mut first_inlets = Vec::new();
        for (index, (node, needs)) in graph.nodes.iter().zip(needs).enumerate() {
            let count = |end: fn(&Edge) -> End| {
                let number = |edge| match end(edge) {
                    End::Stage(node, number) if node == index => number + 1,
                    _ => 0,
                };
                edges.iter().map(number).max().unwrap_or(0)
            };
            let inputs = count(|edge| edge.to);
            let outputs = count(|edge| edge.from);
            let own = (0..outputs).map(|output| {
                leaving(End::Stage(index, output)).ok_or_else(|| {
                    Error::new(format!("`{}.{output}`", node.name), "no link leaves it")
                        .fix("number the outputs from 0, without a gap")
                })
            });
            let checked =
                if graph.lone { Ok(()) } else { check_ends(&node.name, &needs, inputs, outputs) };
            let own =
                checked.and(own.collect()).map_err(|error| graph.locate(&node.span, error))?;
            let target = |handed| move |input| Target::Stage { node: index, input, handed };
            first_inlets.push(targets.len());
            targets.extend((0..inputs).map(target(false)));
            let handed = targets.len();
            targets.extend((0..inputs.max(1)).filter(|_| needs.hands_off).map(target(true)));
            let name = node.name.clone();
            let kind = node.kind.clone();
            nodes.push(LaidNode { name, kind, needs, inputs, edges: own, handed });
        }
        for (port, (name, spec, span)) in graph.ports.iter().enumerate() {
            if !edges.iter().any(|edge| [edge.from, edge.to].contains(&End::Port(port))) {
                return Err(graph.locate(span, unlinked(name)));
            }
            if spec.hub().is_some() && leaving(End::Port(port)).is_none() {
                let error = Error::new(spec, "it is shared, but no link leaves it");
                return Err(
                    graph.locate(span, error.fix("add one for the frames that no program takes"))
                );
            }
        }
        let level = |end| match end {
            End::Port(_) => Offloads::SuperFrames,
            End::Stage(node, _) => nodes[node].needs.offloads,
        };
        let lay = |&Edge { from, to }: &Edge| LaidEdge {
            names: [from, to].map(|end| graph.end_name(end)),
            from,
            inlet: match to {
                End::Port(port) => port,
                End::Stage(node, input) => first_inlets[node] + input,
            },
            adapts_to: (level(to) < level(from)).then_some(level(to)),
        };
        let port =
            |(port, (name, ..)): (_, &(String, _, _))| (name.clone(), leaving(End::Port(port)));
        let mut layout = Layout {
            ports: graph.ports.iter().enumerate().map(port).collect(),
            edges: edges.iter().map(lay).collect(),
            inlets: targets
                .into_iter()
                .map(|target| Inlet { target, origins: Vec::new() })
                .collect(),
            nodes,
            order: Vec::new(),
            lone: graph.lone,
        };
        layout.order = layout.downstream_order();
        for port in 0..layout.ports.len() {
            layout
                .reach(port)
                .into_iter()
                .for_each(|inlet| layout.inlets[inlet].origins.push(port));
        }
        Ok(layout)
    }

    /// The inlets that frames from `port` can get to, nearest first.
    fn reach(&self, port: usize) -> Vec<usize> {
        let mut found: Vec<_> =
            self.ports[port].1.iter().map(|&edge| self.edges[edge].inlet).collect();
        let mut seen = vec![false; self.nodes.len()];
        for next in 0.. {
            let Some(&inlet) = found.get(next) else { break };
            if let Target::Stage { node, .. } = self.inlets[inlet].target
                && !std::mem::replace(&mut seen[node], true)
            {
                let LaidNode { edges, handed, inputs, needs, .. } = &self.nodes[node];
                found.extend(edges.iter().map(|&edge| self.edges[edge].inlet));
                found.extend((*handed..handed + inputs.max(&1)).filter(|_| needs.hands_off));
            }
        }
        found
    }

    /// The port that `edge` leads to through stages that are mere bumps in the wire.
    pub fn port_beyond(&self, mut edge: usize) -> Option<usize> {
        for _ in 0..=self.edges.len() {
            match self.inlets[self.edges[edge].inlet].target {
                Target::Port(port) => return Some(port),
                Target::Stage { node, input, .. } => match (&self.nodes[node].edges[..], input) {
                    (&[only], _) => edge = only,
                    (&[first, second], 0..=1) if self.nodes[node].inputs == 2 => {
                        edge = if input == 0 { second } else { first }
                    }
                    (&[first, second, ..], 0..=1) if self.nodes[node].needs.is_bump => {
                        edge = if input == 0 { second } else { first }
                    }
                    _ => break,
                },
            }
        }
        None
    }

    /// The ports with an edge straight to an input.
    pub fn ports_feeding(&self, node: usize, input: usize) -> Vec<usize> {
        let target = Target::Stage { node, input, handed: false };
        let feeds = |edge: usize| self.inlets[self.edges[edge].inlet].target == target;
        (0..self.ports.len()).filter(|&port| self.ports[port].1.is_some_and(feeds)).collect()
    }

    /// The stage and the port that send to `inlet`, for each edge or hand-off that does.
    pub fn senders(&self, inlet: usize) -> Vec<Target> {
        if let Target::Stage { node, handed: true, .. } = self.inlets[inlet].target {
            return vec![Target::Stage { node, input: 0, handed: true }];
        }
        let sender = |edge: &LaidEdge| match edge.from {
            End::Port(port) => Target::Port(port),
            End::Stage(node, _) => Target::Stage { node, input: 0, handed: false },
        };
        self.edges.iter().filter(|edge| edge.inlet == inlet).map(sender).collect()
    }

    fn downstream_order(&self) -> Vec<usize> {
        let sends = |from: usize, to: usize| {
            let mut targets = self.nodes[from]
                .edges
                .iter()
                .map(|&edge| self.inlets[self.edges[edge].inlet].target);
            from != to
                && targets.any(|target| matches!(target, Target::Stage { node, .. } if node == to))
        };
        let mut left: Vec<_> = (0..self.nodes.len()).collect();
        let next = |_| {
            let is_first = |&to: &usize| !left.iter().any(|&from| sends(from, to));
            left.remove(left.iter().position(is_first).unwrap_or(0))
        };
        (0..self.nodes.len()).map(next).collect()
    }

    pub fn find_stage(&self, name: &str) -> Result<usize> {
        super::find_stage(self.nodes.iter().map(|node| node.name.as_str()), name)
    }

    /// An edge by its start, such as `eth0` or `filter.1`, or by both ends, such as `a -> b`.
    pub fn find_edge(&self, text: &str) -> Result<usize> {
        let wanted: Vec<_> = text.split("->").map(str::trim).collect();
        let is = |(name, wanted): (&String, &&str)| {
            let stage = name.rsplit_once('.').filter(|(stage, _)| self.find_stage(stage).is_ok());
            [name.as_str(), stage.map_or(name.as_str(), |(stage, _)| stage)].iter().any(|name| {
                name.eq_ignore_ascii_case(wanted) || name.trim_end_matches(':') == *wanted
            })
        };
        let fits =
            |edge: &usize| wanted.len() <= 2 && self.edges[*edge].names.iter().zip(&wanted).all(is);
        let found: Vec<_> = (0..self.edges.len()).filter(fits).collect();
        if let [only] = found[..] {
            return Ok(only);
        }
        let (cause, choices) = if found.is_empty() {
            ("there is no such edge", (0..self.edges.len()).collect())
        } else {
            ("that could be several edges", found)
        };
        let choices: Vec<_> =
            choices.iter().map(|&edge| self.edges[edge].names.join(" -> ")).collect();
        Err(Error::new(format!("`{text}`"), cause)
            .fix(format!("choose from {}", choices.join(", "))))
    }

    /// What the stages together ask of the ports and pools.
    pub fn port_needs(&self, mappings: &[Mapping]) -> Needs {
        let each = || self.nodes.iter().map(|node| &node.needs);
        let mut all = Needs::new();
        all.offloads = each().map(|needs| needs.offloads).min().unwrap_or(Offloads::SuperFrames);
        all.held = each().fold(PoolSize::default(), |held, needs| held + needs.held);
        all.small_packets = each().any(|needs| needs.small_packets);
        all.timestamps = each().any(|needs| needs.timestamps);
        all.never_waits = each().any(|needs| needs.never_waits);
        all.unhurried = each().next().is_some() && each().all(|needs| needs.unhurried);
        if self.lone && matches!(self.nodes[0].needs.replication, Replication::Never) {
            all.replication = Replication::Never;
        }
        if !self.lone || each().any(Needs::crosses_slices) || mappings != [Mapping::new()] {
            all.in_transit = IN_TRANSIT;
        }
        (0..self.ports.len()).fold(all, |all, port| all.intake_on(port, self.intake(port)))
    }

    /// The first stage says what is taken from a port, and those behind it add their claims.
    fn intake(&self, port: usize) -> Intake {
        let of = |inlet: usize| match self.inlets[inlet].target {
            Target::Stage { handed: true, .. } => None,
            Target::Stage { node, input, .. } => {
                let LaidNode { needs, edges, .. } = &self.nodes[node];
                let port_of = |output: usize| self.port_beyond(*edges.get(output)?);
                Some(needs.intake_of(input).clone().renumbered(port_of))
            }
            Target::Port(_) => Some(Intake::transit()),
        };
        let reach = self.reach(port).into_iter().take(if self.lone { 1 } else { usize::MAX });
        reach.filter_map(of).reduce(Intake::with_claims_of).unwrap_or(Intake::nothing())
    }
}

fn unlinked(name: &str) -> Error {
    Error::new(format!("`{name}`"), "no link names it").fix("link it, or take it out")
}

fn check_ends(name: &str, needs: &Needs, inputs: usize, outputs: usize) -> Result<()> {
    if inputs + outputs == 0 {
        return Err(unlinked(name));
    }
    for (allowed, count, what) in
        [(&needs.inputs, inputs, "input"), (&needs.outputs, outputs, "output")]
    {
        if let Some(allowed) = allowed.as_ref().filter(|allowed| !allowed.contains(&count)) {
            let wanted = match (allowed.start(), allowed.end()) {
                (least, most) if least == most => least.to_string(),
                (least, &usize::MAX) => format!("{least} or more"),
                (least, most) => format!("{least} to {most}"),
            };
            let plural = if count == 1 { "" } else { "s" };
            return Err(Error::new(
                format!("`{name}`"),
                format!("the links give it {count} {what}{plural}"),
            )
            .fix(format!("give it {wanted}")));
        }
    }
    Ok(())
}
