// The page works without this. It follows Airflow's theme, copies commands and opens task logs.
"use strict";

function followTheme() {
  const theme = localStorage.getItem("theme");
  document.documentElement.dataset.theme = theme === "dark" || theme === "light" ? theme : "";
}
followTheme();
addEventListener("storage", followTheme);

addEventListener("click", async (event) => {
  const link = event.target.closest("a[data-airflow]");
  if (link && parent !== window) {
    // Airflow's frame may not navigate its window, so ask the router there.
    event.preventDefault();
    parent.history.pushState(null, "", link.href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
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
  }
});
