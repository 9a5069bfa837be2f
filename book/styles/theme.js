// Mends the theme's printing and its sidebars.
{
  // Paper is white, and nothing on it can be unfolded. Hints and solutions stay as they are.
  let restore;
  const print = (on) => {
    if (on === Boolean(restore)) return;
    const { dataset } = document.documentElement;
    if (on) {
      const [theme, folded] = [dataset.theme, document.querySelectorAll("details.hide:not([open])")];
      restore = () => {
        dataset.theme = theme;
        folded.forEach((x) => (x.open = false));
      };
      dataset.theme = "light";
      folded.forEach((x) => (x.open = true));
    } else {
      restore();
      restore = undefined;
    }
  };
  addEventListener("beforeprint", () => print(true));
  addEventListener("afterprint", () => print(false));
  matchMedia("print").onchange = (event) => print(event.matches);

  // The theme keeps the sidebar where it was on the last page, wherever this page is in it.
  const showCurrent = () => {
    const link = document.querySelector(".bd-sidebar-primary a.current");
    const sidebar = link?.closest(".bd-sidebar-primary");
    if (!sidebar) return;
    const [{ top, bottom }, frame] = [link, sidebar].map((x) => x.getBoundingClientRect());
    if (top < Math.max(frame.top, 0) || bottom > Math.min(frame.bottom, innerHeight)) {
      sidebar.scrollTop += top - innerHeight / 2;
    }
  };
  addEventListener("load", showCurrent);

  // On a phone the sidebars are dialogs, and a link within the page would leave one over the text.
  const follow = ({ target }) => {
    if (target.closest(".primary-toggle")) requestAnimationFrame(showCurrent);
    target.closest("dialog a[href^='#']")?.closest("dialog").close();
  };
  addEventListener("click", follow, true);
}
