//! From chains such as `a -> b.1` to numbered edges.

use super::{Graph, Span};
use crate::{Error, Result};

const MAX_PARTS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Port(usize),
    /// With the number of its input or output.
    Stage(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: End,
    pub to: End,
}

/// An end as it was written: a port, or a stage that may still lack its number.
#[derive(Clone, Copy)]
enum Named {
    Port(usize),
    Stage(usize, Option<usize>),
}

struct ParsedLink<'graph> {
    ends: [Named; 2],
    both_ways: bool,
    chain: &'graph (String, Span),
}

pub fn check_names(graph: &Graph) -> Result<()> {
    let ports = graph.ports.iter().map(|(name, _, span)| (name, span));
    let names: Vec<_> =
        ports.chain(graph.nodes.iter().map(|node| (&node.name, &node.span))).collect();
    if names.len() > MAX_PARTS {
        return Err(Error::new("the graph", format!("it has {} ports and stages", names.len()))
            .fix(format!("use at most {MAX_PARTS}")));
    }
    for (index, (name, span)) in names.iter().enumerate() {
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
        let (cause, fix) = if name.is_empty() || name.ends_with('-') || !name.chars().all(plain) {
            ("that is no name", "use letters, digits, _ and -")
        } else if names[..index].iter().any(|(other, _)| other.eq_ignore_ascii_case(name)) {
            ("the name is used twice", "give each port and stage its own")
        } else {
            continue;
        };
        return Err(graph.locate(span, Error::new(format!("`{name}`"), cause).fix(fix)));
    }
    Ok(())
}

fn name(graph: &Graph, text: &str) -> Result<Named> {
    let refuse = |cause: &str| Error::new(format!("`{text}`"), cause);
    let (name, number) = text.split_once('.').map_or((text, None), |(name, n)| (name, Some(n)));
    let number = number.map(|number| number.parse().ok().filter(|&number| number < MAX_PARTS));
    let port = graph.ports.iter().position(|(known, ..)| known.eq_ignore_ascii_case(name));
    let stage = graph.nodes.iter().position(|node| node.name.eq_ignore_ascii_case(name));
    match (port, stage, number) {
        (Some(port), _, None) => Ok(Named::Port(port)),
        (Some(_), ..) => Err(refuse("a port has no numbered ends").fix(format!("write {name}"))),
        (_, Some(_), Some(None)) => {
            Err(refuse("that is no number of an input or output").fix(format!("write {name}.1")))
        }
        (_, Some(stage), number) => Ok(Named::Stage(stage, number.flatten())),
        _ => {
            let ports = graph.ports.iter().map(|(name, ..)| name.as_str());
            let all: Vec<_> = ports.chain(graph.nodes.iter().map(|node| &*node.name)).collect();
            Err(refuse("there is no such port or stage")
                .fix(format!("choose from {}", all.join(", "))))
        }
    }
}

fn parse<'graph>(graph: &Graph, chain: &'graph (String, Span)) -> Result<Vec<ParsedLink<'graph>>> {
    let parts: Vec<_> = chain.0.split("->").map(str::trim).collect();
    let mut ends = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let last = index + 1 == parts.len();
        // Splitting `a <-> b` at the arrow has left its `<` on the first part.
        let text = match part.strip_suffix('<') {
            Some(name) if !last => name.trim(),
            _ => part,
        };
        if parts.len() < 2 || text.is_empty() {
            return Err(Error::new(format!("`{}`", chain.0), "that is no link")
                .fix("write it like a -> b or a <-> b"));
        }
        let end = name(graph, text)?;
        if matches!(end, Named::Stage(_, Some(_))) && index > 0 && !last {
            return Err(Error::new(
                format!("`{text}`"),
                "the number could be its input or its output",
            )
            .fix("split the chain there"));
        }
        ends.push((end, text.len() < part.len()));
    }
    let link = |two: &[(Named, bool)]| ParsedLink {
        ends: [two[0].0, two[1].0],
        both_ways: two[0].1,
        chain,
    };
    Ok(ends.windows(2).map(link).collect())
}

/// An input without a number is 0. An output, or an end of a two-way link, is the next free one.
pub fn resolve(graph: &Graph) -> Result<Vec<Edge>> {
    let mut links = Vec::new();
    for chain in &graph.links {
        links.extend(parse(graph, chain).map_err(|error| graph.locate(&chain.1, error))?);
    }
    let sending = |link: &ParsedLink| link.ends.into_iter().take(1 + usize::from(link.both_ways));
    let mut taken = vec![Vec::new(); graph.nodes.len()];
    for end in links.iter().flat_map(sending) {
        if let Named::Stage(node, Some(number)) = end {
            taken[node].push(number);
        }
    }
    let mut edges: Vec<Edge> = Vec::new();
    for link in &links {
        let mut number = |end, sends: bool| match end {
            Named::Port(port) => End::Port(port),
            Named::Stage(node, None) if sends => {
                let free = (0..).find(|number| !taken[node].contains(number)).unwrap_or_default();
                taken[node].push(free);
                End::Stage(node, free)
            }
            Named::Stage(node, number) => End::Stage(node, number.unwrap_or(0)),
        };
        let from = number(link.ends[0], true);
        let to = number(link.ends[1], link.both_ways);
        let back = link.both_ways.then_some(Edge { from: to, to: from });
        for edge in [Edge { from, to }].into_iter().chain(back) {
            if edges.iter().any(|other| other.from == edge.from) {
                let error =
                    Error::new(format!("`{}`", graph.end_name(edge.from)), "two links leave it")
                        .fix("to send copies both ways, use a stage of type tee");
                return Err(graph.locate(&link.chain.1, error));
            }
            edges.push(edge);
        }
    }
    Ok(edges)
}

impl Graph {
    pub(super) fn end_name(&self, end: End) -> String {
        match end {
            End::Port(port) => self.ports[port].0.clone(),
            End::Stage(node, number) => format!("{}.{number}", self.nodes[node].name),
        }
    }
}
