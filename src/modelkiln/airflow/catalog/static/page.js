// The page works without this. It follows Airflow's theme, copies commands, and follows and
// steers Airflow's navigation.
"use strict";

function followTheme() {
  const theme = localStorage.getItem("theme");
  document.documentElement.dataset.theme = theme === "dark" || theme === "light" ? theme : "";
}
followTheme();
addEventListener("storage", followTheme);

// The sidebar's link leads to the route that Airflow is on already, so it would leave the frame be.
function followSidebar(event) {
  if (event.target.closest('a[href$="/plugin/models"]') && !(event.ctrlKey || event.metaKey)) {
    location.assign("./");
  }
}
if (parent !== window) {
  parent.addEventListener("click", followSidebar, true);
  addEventListener("pagehide", () => parent.removeEventListener("click", followSidebar, true));
}

addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-airflow]");
  if (link && parent !== window) {
    // Airflow's frame may not navigate its window, so ask the router there.
    event.preventDefault();
    parent.history.pushState(null, "", link.href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  }
  if (event.target.closest("a[data-login]") && parent !== window) {
    // Airflow asks for a login when it loads, which it must do in its window and not in the frame.
    event.preventDefault();
    parent.location.reload();
  }
  const button = event.target.closest("button[data-copy]");
  if (button) {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Press Ctrl-C";
    }
    clearTimeout(button.reset);
    button.reset = setTimeout(() => (button.textContent = "Copy"), 3000);
  }
});
