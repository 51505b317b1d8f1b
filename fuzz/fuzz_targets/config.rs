//! Any text as a graph, as a site's file, and as a file of routes. Nothing is opened.
#![no_main]

use netslice_apps::gateway::Site;
use netslice_apps::router::{Interface, Routes};
use std::cell::RefCell;
use std::io::Write;

thread_local!(static ROUTES: RefCell<Routes> = Routes::new(vec![Interface::new("eth0", None, 1500); 2]).unwrap().into());

libfuzzer_sys::fuzz_target!(|text: &str| {
    // A filter could look names up, and a service opens the files that it names.
    let lowercase = text.to_lowercase();
    if !lowercase.contains("match") && !lowercase.contains("services") {
        let graph = netslice_apps::registry().parse("graph.toml".as_ref(), text);
        let _ = graph
            .and_then(|graph| graph.dot(&Default::default()))
            .map_err(|error| error.to_string());
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let _ = Site::load(file.path()).map_err(|error| error.to_string());
    ROUTES.with_borrow_mut(|routes| _ = routes.load("routes", text));
});
